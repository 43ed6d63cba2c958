# ruff: noqa  # FORWARDER
from jaxloader.storage.discovery import StorageOptions as Options
from jaxloader.storage.discovery import locate as locate
from jaxloader.storage.discovery import locate_all as locate_all
from jaxloader.storage.discovery import locate_output_folder as folder_to_write
from jaxloader.storage.discovery import locate_output_file as file_to_write

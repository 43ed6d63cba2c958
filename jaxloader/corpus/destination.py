# ruff: noqa  # FORWARDER
from jaxloader.corpus.writer import OVERWRITE as OVERWRITE
from jaxloader.corpus.writer import CHECKPOINT_FILE as RECEIPT
from jaxloader.corpus.writer import is_corpus_file as is_ours
from jaxloader.corpus.writer import existing_corpus as corpus_in
from jaxloader.corpus.writer import locked_for_writing as writing
from jaxloader.corpus.writer import write_manifest as finish
from jaxloader.corpus.writer import remove_leftovers as tidy_up

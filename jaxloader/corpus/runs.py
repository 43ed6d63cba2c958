# ruff: noqa  # FORWARDER
from jaxloader.corpus.ragged import ranges as ranges
from jaxloader.corpus.ragged import offsets as offsets
from jaxloader.corpus.ragged import bounds_of as bounds_of
from jaxloader.corpus.ragged import memory_extent as held
from jaxloader.corpus.ragged import fetch_if_remote as within_reach
from jaxloader.corpus.ragged import copy_runs as copy_runs
from jaxloader.corpus.ragged import read_runs as read_runs
from jaxloader.corpus.ragged import rows_with_runs as rows_with_runs

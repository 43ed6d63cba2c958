# ruff: noqa  # FORWARDER
from jaxloader.corpus.store import Selection as Selection
from jaxloader.corpus.store import selection_of as selection_of
from jaxloader.corpus.store import join_selections as join_selections

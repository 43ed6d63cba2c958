# ruff: noqa  # FORWARDER
from jaxloader.records.locations import JsonObject as JsonObject
from jaxloader.records.locations import ErrorHandler as OnBad
from jaxloader.records.locations import RecordLocation as Place
from jaxloader.records.locations import LocatedRecord as Placed
from jaxloader.records.locations import RecordList as Records
from jaxloader.records.locations import with_locations as with_places
from jaxloader.records.locations import locations_of as places_of
from jaxloader.records.locations import quoted as quoted

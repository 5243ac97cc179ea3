"""What is done with a copy in each state, at each event."""

import errno
import itertools

import pytest

from fsshim.copies.ledger import Ledger
from fsshim.copies.state import Action, Budget, Content, CopyStatus, Event, Failure, Kind, Users, decide

DETAILS = {
    "alive": {"has_live_writer": True},
    "aside": {"is_set_aside": True},
    "mapped": {"is_mapped": True},
    "flushed": {"has_flush_waiting": True},
    "failed": {"failure": Failure(errno.EIO, "down", tries=4)},
    "large": {"size": 400 << 20},
    "published": {"publish_seconds": 0.01},
    "slow": {"publish_seconds": 2.0},
    "standby": {"standby_seconds": 1.0},
}
BUDGETS = {"spent": "is_spent", "reopens": "may_reopen", "urgent": "is_urgent"}

# event, kind, content, users, details and the seconds waited, action
TABLE = """
CLOSE   FILE     WHOLE    NONE                                 PUBLISH
CLOSE   FILE     WHOLE    NONE     spent reopens               PUBLISH
CLOSE   FILE     CLEAN    NONE                                 REMOVE
CLOSE   FILE     CLEAN    READERS                              NOTHING
CLOSE   UPDATE   CHANGING LIBRARY  flushed                     NOTHING
CLOSE   UPDATE   TORN     NONE                                 SET_ASIDE
CLOSE   LOG      WHOLE    NONE     reopens                     PUBLISH
CLOSE   LOG      WHOLE    NONE     reopens spent               DEFER
CLOSE   LOG      WHOLE    NONE     reopens spent failed        PUBLISH
CLOSE   LOG      WHOLE    NONE     spent                       PUBLISH
CLOSE   LOG      CLEAN    NONE     reopens                     NOTHING
CLOSE   LOG      CLEAN    NONE                                 REMOVE
FLUSH   UPDATE   CHANGING LIBRARY                              PUBLISH
FLUSH   UPDATE   CHANGING LIBRARY  large 10                    DEFER
FLUSH   UPDATE   CHANGING LIBRARY  slow 17                     DEFER
FLUSH   UPDATE   CHANGING LIBRARY  slow 19                     PUBLISH
FLUSH   DATABASE CHANGING LIBRARY  slow                        PUBLISH
FLUSH   DATABASE CHANGING LIBRARY  slow spent                  DEFER
FLUSH   DATABASE CHANGING LIBRARY  slow spent urgent           PUBLISH
SYNC    LOG      WHOLE    WRITERS  spent                       PUBLISH
SYNC    FILE     CLEAN    WRITERS                              NOTHING
SYNC    UPDATE   CHANGING LIBRARY  urgent                      NOTHING
SYNC    UPDATE   CHANGING LIBRARY  flushed                     NOTHING
SYNC    UPDATE   CHANGING LIBRARY  flushed urgent              PUBLISH
UNLOCK  LOG      WHOLE    WRITERS                              DEFER
UNLOCK  FILE     WHOLE    WRITERS                              PUBLISH
CHILD   LOG      WHOLE    WRITERS                              PUBLISH
CHILD   LOG      WHOLE    WRITERS  spent                       DEFER
CHILD   LOG      WHOLE    WRITERS  spent urgent                PUBLISH
CHILD   LOG      WHOLE    NONE     spent                       PUBLISH
CHILD   FILE     WHOLE    WRITERS  mapped large                DEFER
CHILD   UPDATE   CHANGING WRITERS                              NOTHING
TICK    LOG      WHOLE    WRITERS  alive 0.5                   DEFER
TICK    LOG      WHOLE    WRITERS  alive 1.5                   PUBLISH
TICK    LOG      WHOLE    WRITERS  alive published 4           DEFER
TICK    LOG      WHOLE    WRITERS  alive published 6           PUBLISH
TICK    LOG      WHOLE    WRITERS  alive published large 499   DEFER
TICK    LOG      WHOLE    WRITERS  alive published standby 49  DEFER
TICK    LOG      WHOLE    WRITERS  alive published standby 51  PUBLISH
TICK    LOG      WHOLE    WRITERS  alive published urgent      PUBLISH
TICK    LOG      WHOLE    WRITERS  alive published -9          PUBLISH
TICK    LOG      WHOLE    NONE     alive published             DEFER
TICK    LOG      WHOLE    NONE     published                   PUBLISH
TICK    LOG      CLEAN    NONE     alive published 6           REMOVE
TICK    LOG      WHOLE    NONE     failed 3                    DEFER
TICK    LOG      WHOLE    NONE     failed 5                    PUBLISH
TICK    FILE     CLEAN    NONE     failed alive                NOTHING
TICK    FILE     WHOLE    NONE     alive                       PUBLISH
TICK    UPDATE   CHANGING LIBRARY  alive flushed               PUBLISH_FLUSH
TICK    UPDATE   TORN     NONE                                 SET_ASIDE
EXIT    LOG      WHOLE    WRITERS  spent                       PUBLISH
EXIT    UPDATE   CHANGING LIBRARY  flushed                     PUBLISH_FLUSH
EXIT    UPDATE   CHANGING LIBRARY                              NOTHING
EXIT    FILE     KEPT     NONE     aside                       NOTHING
RECOVER FILE     KEPT     NONE     aside                       PUBLISH
RECOVER TREE     WHOLE    NONE                                 PUBLISH
RECOVER LOG      WHOLE    WRITERS                              NOTHING
RECOVER UPDATE   TORN     NONE                                 SET_ASIDE
RECOVER UPDATE   TORN     NONE     aside                       NOTHING
RECOVER TREE     CLEAN    NONE                                 REMOVE
RELEASE FILE     WHOLE    NONE                                 NOTHING
RELEASE FILE     CLEAN    NONE                                 REMOVE
"""


def situation(kind, content, users, details):
    status = CopyStatus(kind, content, users)
    for word in set(details) - set(BUDGETS):
        status = status._replace(**DETAILS.get(word) or {"seconds_waited": float(word)})
    return status, Budget(**{field: word in details for word, field in BUDGETS.items()})


@pytest.mark.parametrize("row", [" ".join(line.split()) for line in TABLE.strip().splitlines()])
def test_the_table(row):
    event, kind, content, users, *details, action = row.split()
    status, budget = situation(Kind[kind], Content[content], Users[users], details)
    assert decide(status, Event[event], budget) is Action[action]


def test_no_situation_removes_data_or_publishes_what_is_torn():
    pairs = list(itertools.combinations([*DETAILS, *BUDGETS, "1000"], 2))
    for kind, content, users, details in itertools.product(Kind, Content, Users, pairs):
        status, budget = situation(kind, content, users, details)
        for event in Event:
            action = decide(status, event, budget)
            assert action is not Action.REMOVE or (content, users) == (Content.CLEAN, Users.NONE)
            is_asked_by_writer = event in (Event.FLUSH, Event.SYNC, Event.UNLOCK)
            assert action is not Action.PUBLISH or content is not Content.TORN or is_asked_by_writer


@pytest.mark.parametrize(
    "fields, kind",
    [
        ({"access": "append"}, Kind.LOG),
        ({"access": "stream"}, Kind.FILE),
        ({"access": "update"}, Kind.UPDATE),
        ({"access": "update", "name": "sqlite-replica"}, Kind.DATABASE),
        ({"access": "update", "is_tree": True}, Kind.TREE),
    ],
)
def test_what_the_fields_of_a_ledger_mean(fields, kind):
    assert Ledger(**{"name": "data", **fields}).kind is kind

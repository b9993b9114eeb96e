"""What a token is, and which part of a prompt it lies in."""

from enum import IntEnum


class Role(IntEnum):
    """What a token is. The roles from ``QUERY_TEMPLATE`` on make up the query."""

    PAD = 0
    BOS = 1
    TEXT = 2  # an instruction, a chat preamble or free text
    TEMPLATE = 3
    INPUT = 4
    LABEL = 5
    QUERY_TEMPLATE = 6
    QUERY_INPUT = 7
    ANSWER = 8  # answer tokens fed back in, to score the ones that follow


class Side(IntEnum):
    """The parts that a scheme tells apart, in their order."""

    START = 0
    COPY = 1  # InvICL's first copy of the demonstrations
    CONTEXT = 2
    QUERY = 3

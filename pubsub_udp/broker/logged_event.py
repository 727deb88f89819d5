"""An entry of the broker's log that both people and programs can read."""


class LoggedEvent(dict[str, object]):
    """This holds an event's fields, and prints as a sentence.

    Log it as `logger.info("%s", event)`. Python's logging then makes it the record's `args`, as it does with
    any lone mapping, so a formatter finds the fields there.
    """

    def __init__(self, text: str, event: str, **fields: object) -> None:
        super().__init__(event=event, **fields)
        self._text = text

    def __str__(self) -> str:
        return self._text

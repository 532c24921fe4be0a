"""Exceptions whose messages are written for users. The command line prints them as one line."""


class CPCError(Exception):
    """The input, the settings or a saved file is invalid."""


class ReadError(CPCError, ValueError):
    """One input cannot be used. The message is the reason, and the caller names the input."""


class TrainingError(CPCError):
    """Training cannot continue, because the model is not causal, diverged or collapsed."""


def make_no_usable_input_error(inputs: str, example: object = None) -> CPCError:
    """Return the error for a job that skipped every input.

    Args:
        inputs: A plural noun for the inputs, such as `"items"`.
        example: One skipped input, whose `str` includes the reason.
    """
    detail = f", such as {example}" if example else ""
    return CPCError(f"none of the {inputs} can be used{detail}")

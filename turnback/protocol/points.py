"""The syntax by which requests and commands name a turn, a step, a checkpoint or the start."""

MAX_NUMBER_DIGITS = 18  # the protocol's integers have 64 bits
_NUMBER = f"[0-9]{{1,{MAX_NUMBER_DIGITS}}}"

TURN_PATTERN = f"start|{_NUMBER}"
STEP_PATTERN = rf"{_NUMBER}\.{_NUMBER}|@{_NUMBER}"
# It has no `..`, which separates the ends of a range.
CHECKPOINT_PATTERN = r"(?!(?:start|[0-9]+(?:\.[0-9]+)?)(?:$|\.\.))\w[\w-]*(?:\.[\w-]+)*"
POINT_PATTERN = f"{STEP_PATTERN}|{TURN_PATTERN}|{CHECKPOINT_PATTERN}"
MAX_CHECKPOINT_CHARACTERS = 100
CHECKPOINT_RULE = (
    f"up to {MAX_CHECKPOINT_CHARACTERS} letters, digits, `_`, `-` and single dots, and not `start`, a turn or a step"
)

type PointName = int | str

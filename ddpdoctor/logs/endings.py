"""The lines with which a job says that it has come to its good end."""

from __future__ import annotations

import re

FINISHED = re.compile(
    r"(?i)\b(?:training (?:is |has )?(?:complete|finished|done)|(?:finished|end(?: of)?|done) training"
    r"|exits successfully|worker group successfully finished|Trainer\.fit` stopped|train_runtime\b"
    r"|training time:? \d+:\d\d|Final validation metrics)"
)
CUES_OF_THE_END = ("raining", "RAINING", "successfully", "stopped", "train_runtime", "Final")
NO_GOOD_END = r"(?i)(?:code|status):? -?[1-9]|failed|with errors?|training (?:of |for )?(?:epoch|step)"
SAVED_THE_MODEL = re.compile(
    r"(?i)\b(?:model|weights) (?:was |is |has been )?(?:saved|written)\b"
    r"|\b(?:saved|wrote) (?:(?:the |final |trained )*(?:model|weights)\b|(?:to )?\S+\.(?:pth?|safetensors|bin)\b)"
)
SAVED_ON_THE_WAY = r"(?i)checkpoint|ckpt|best|epoch|step|iter|emergency|interrupt|crash|\b(?:not|no|never)\b"
# What a server or a script prints last. It prints that after an error too.
EXITED = re.compile(
    r"(?i)application shutdown complete|\bscript exiting\b|^all done[.!]*$"
    r"|^(?:job|run|script) (?:done|finished|completed?)(?: successfully)?[.!]*$"
)


def says_finished(text: str) -> bool:
    """Whether the job says that its training is over."""
    found = any(cue in text for cue in CUES_OF_THE_END) and FINISHED.search(text, 0, 300)
    return bool(found) and not re.search(NO_GOOD_END, text[:300])


def says_saved(text: str) -> bool:
    """Whether the job says that it has saved its model, and not just a checkpoint."""
    has_a_cue = any(cue in text for cue in ("aved", "ritten", "rote"))
    return bool(has_a_cue and SAVED_THE_MODEL.search(text, 0, 300)) and not re.search(SAVED_ON_THE_WAY, text[:300])

"""Phrases that say nothing. The rewriting task adds them to plain notes, and its reward looks for them."""

OPENINGS = (
    "it is important to note that",
    "please be advised that",
    "it is worth mentioning that",
    "as you may already be aware",
    "we would like to inform you that",
    "needless to say",
    "it should be pointed out that",
    "for what it is worth",
    "it goes without saying that",
    "we wanted to reach out to say that",
    "as a matter of fact",
    "kindly be reminded that",
)
CLOSINGS = (
    "going forward",
    "at the end of the day",
    "for all intents and purposes",
    "all things considered",
    "as it were",
    "in the grand scheme of things",
    "when all is said and done",
    "so to speak",
)
PADDING = (*OPENINGS, *CLOSINGS, "basically", "essentially", "at this point in time", "due to the fact that")

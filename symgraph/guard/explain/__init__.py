"""From a birth to a report: its causes and its remedies."""

class Report:
    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


class NanGuardError(AssertionError):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

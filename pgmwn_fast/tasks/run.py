"""What training returns, and the folder that it becomes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.report.audit import Audit, write_audit, write_suggestions
from pgmwn_fast.report.findings import Findings
from pgmwn_fast.report.metrics import Predictions
from pgmwn_fast.report.page import write_report


@dataclass
class Run:
    model: TrainedModel
    metrics: dict[str, Any]
    findings: Findings
    suggestions: Predictions
    """For the rows with no label."""

    @property
    def audit(self) -> Audit:
        return self.findings.audit

    def save(self, folder: Path) -> None:
        self.model.save(folder)
        data, categories = self.findings.data, self.model.card.categories
        write_audit(folder / "label_audit.csv", data, self.audit, categories)
        write_suggestions(
            folder / "unlabelled.csv", data.unlabelled or data.select([]), self.suggestions, categories
        )
        write_report(folder / "report.html", self.findings, self.metrics)
        (folder / "metrics.json").write_text(json.dumps(self.metrics, indent=2) + "\n", encoding="utf-8")

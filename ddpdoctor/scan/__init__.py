"""Reads a project without running it. The names here are for plug-ins that bring scan rules."""

from ddpdoctor.model.problem import Severity
from ddpdoctor.scan.rules import Place, ScanRule, scan_rule
from ddpdoctor.scan.source import Project, PythonSource, Source, argument, text_of

__all__ = ["Place", "Project", "PythonSource", "ScanRule", "Severity", "Source", "argument", "scan_rule", "text_of"]

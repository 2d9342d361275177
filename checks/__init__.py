"""ddpdoctor's built-in checks: one module per subject, loaded like any plug-in."""

name: Bug report
description: A false alarm, a false "ready", advice that didn't work, or a crash
labels: [bug]
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: The command that you ran, what the doctor said, and what your job then did.
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: The report
      description: >-
        Run the same command with `-o report.json` and attach that file, or paste the output of `--format markdown`.
        Names, addresses and tokens are replaced, but read it before you post it.
    validations:
      required: true
  - type: textarea
    id: log
    attributes:
      label: The job's own error
      description: If it failed, its first traceback. This is not redacted.
      render: text

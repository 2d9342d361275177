"""Child processes under a deadline, which never outlive the doctor."""

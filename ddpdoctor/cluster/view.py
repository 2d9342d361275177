"""What a probe across nodes can see and do."""


class Cluster:
    """The nodes that have met."""

"""The patch of `ddpdoctor run --fix` that builds what this Gloo lacks from what it has, with the documented results.

torch.distributed reaches Gloo through the methods of `ProcessGroup`, so those are wrapped, and groups stay torch's own.
A call with no gap goes to Gloo as it is. Any other is made on copies in host memory, and copied back when it is done.
Either way the caller gets our Work, so that a group's collectives finish in their order.

Ranks must send the same things. So what is sent depends only on the release, the collective, its operation and its
dtype. What only one rank knows, such as a tensor's device or shape, decides no more than whether it is copied.
"""

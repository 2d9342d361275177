"""What a plug-in can contribute, and how plug-ins are found."""

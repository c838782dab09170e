"""The logic that the management command, the admin page and the system checks share."""

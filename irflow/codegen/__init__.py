"""From a dispatch to loops over workgroups and workitems. Internal."""

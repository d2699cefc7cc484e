"""What the ops share. Internal: nothing here is part of the API."""

"""What the daemon has measured, kept in SQLite: summaries, alarms, events and failures."""

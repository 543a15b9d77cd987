"""All SQL. Each public function takes a connection and runs in one transaction."""

"""Getting one reply: a single attempt, and the handler that makes several."""

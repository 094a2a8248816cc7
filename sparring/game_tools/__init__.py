"""Around the games: held-out games, games for three, opponents and equilibria."""

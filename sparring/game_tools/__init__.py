"""Around the games: the wording of views, opponents, equilibria, and games for three."""

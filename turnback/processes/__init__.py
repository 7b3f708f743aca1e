"""Other processes: what /proc reports about them, which of them use a mount, and running one as a child."""

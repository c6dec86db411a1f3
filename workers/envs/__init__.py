"""What a policy is asked, and how its replies are scored. Nothing here imports torch."""

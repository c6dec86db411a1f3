"""From config to trials and their stages. Hydra lives here, and nothing here writes to disk."""

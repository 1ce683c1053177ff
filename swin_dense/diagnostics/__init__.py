"""What a model costs, whether the installation is sound, and which backend is fastest here."""

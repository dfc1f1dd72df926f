"""What every part needs: errors, files, ranks, devices, and the folder of a run."""

"""What every part needs: errors, settings, files, ranks and the journal."""

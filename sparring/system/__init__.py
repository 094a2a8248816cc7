"""What any long job needs: errors, files, devices, ranks, chat templates and the shared flags."""

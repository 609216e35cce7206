"""What clickloom is run and tested on."""

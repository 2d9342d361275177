"""`ddpdoctor run`: the user's own command, examined, run and explained."""

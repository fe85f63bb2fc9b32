"""What the applying halves share. A recipe holds copies of them, so they import nothing else of ours."""

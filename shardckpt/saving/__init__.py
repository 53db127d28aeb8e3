"""From captured state to a committed checkpoint: plan, transaction, and saving in the background."""

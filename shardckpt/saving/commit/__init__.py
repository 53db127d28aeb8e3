"""From a draft to a committed checkpoint.

Every rank follows the `transaction`: it stores its shards and its index, and reports (`messages`). The first rank's
`coordinator` claims a folder, outlasts a full disk, and takes the last `steps`. It sees and prunes the run through
`run_view`, and `history` keeps what it has seen for the next save.

The manifest is written last. Until it is durable, older checkpoints go only to make room, and never the last good one.
"""

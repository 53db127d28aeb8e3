"""From a draft to a committed checkpoint.

Every rank follows the `transaction`: it stores its shards and its index, and reports. The first rank's `coordinator`
claims a folder, outlasts a full disk, and takes the last `steps`. The manifest is written last, and nothing is pruned
before it is durable.
"""

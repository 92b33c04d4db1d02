from fiar.attention import guard_staging

report = guard_staging()  # every wrapper, present and future
assert report["BatchDecodeWithPagedKVCacheWrapper"] == "events"

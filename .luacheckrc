std = "lua51"
read_globals = { "redis", "cmsgpack", "struct", "KEYS", "ARGV" }
max_line_length = 120
-- A script includes whole files, and uses only some of what they define.
ignore = { "211", "231", "241", "311/offset" }

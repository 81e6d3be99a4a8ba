#!lua flags=allow-oom
-- Work that was accepted earlier, such as a retry or a next link. A full Redis still takes it, and no guard refuses it.
return require('lib.send')(false)

#!lua
-- New work. With no allow-oom flag, a full Redis refuses it before anything is written.
return require('lib.send')(true)

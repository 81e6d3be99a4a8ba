#!lua flags=allow-oom
-- Replaces what a limit charged one attempt by the true cost. A resend changes nothing more.
--
-- request: { worker, ticket, job, limit's name, cost }
local records, lanes, jobs = require('lib.records'), require('lib.lanes'), require('lib.jobs')

local worker, ticket, number, name, cost = unpack(cmsgpack.unpack(ARGV[1]))
local job = jobs.find(number)
local charged = job and job.worker == worker and job.ticket == ticket and job.extra.charged

if charged and charged[name] then
  for _, gate in ipairs((require('lib.gates').of(lanes.find(job.lane), job))) do
    if gate.name == name and gate.may_hold and gate.rate then
      require('lib.corrections')(gate, cost - charged[name], job.started, charged[name])
    end
  end
  if cost < charged[name] and lanes.find(job.lane).kind == 'broker' then require('lib.terms').announce_change() end
  charged[name] = cost
  jobs.save(number, job)
  require('lib.agenda').catch_up(8)
  records.commit()
end
return cmsgpack.pack(true)

"""Work that must finish even if whoever asked for it has gone."""

from adcp_http.jobs import Jobs

_jobs = Jobs()
spawn, finish = _jobs.spawn, _jobs.finish

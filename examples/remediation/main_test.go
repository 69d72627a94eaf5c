package main

import (
	"testing"

	"github.com/leaselock/leaselock/internal/testing/demo"
)

func TestStory(t *testing.T) {
	demo.Test(t, `
worker1 is unhealthy, and claimed by example-remediation
the controller stops, and another operator tries: leaselock: claim medik8s-leases/node-worker1: held by "example-remediation"
it restarts and renews; same acquisition: true
worker1 comes back healthy, and the other operator tries: ok
`, story)
}

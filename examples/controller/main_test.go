package main

import (
	"testing"

	"github.com/leaselock/leaselock/internal/testing/demo"
)

func TestStory(t *testing.T) {
	demo.Test(t, `
20 requests on two pools got 20 different addresses
after shutdown pool-blue-... has the holder ""
after shutdown pool-green... has the holder ""
leaselock_locks_held 0
`, story)
}

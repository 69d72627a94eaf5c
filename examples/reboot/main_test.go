package main

import (
	"testing"

	"github.com/leaselock/leaselock/internal/testing/demo"
)

func TestMain(m *testing.M) {
	if !ranAsAgent() {
		m.Run()
	}
}

func TestStory(t *testing.T) {
	demo.Test(t, `
at first: node-a has slot 0
at first: node-b has slot 1
with both agents killed: node-c must wait
after its reboot: node-b has slot 1
once node-b is healthy: node-c has slot 1
`, story)
}

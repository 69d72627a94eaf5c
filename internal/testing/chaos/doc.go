// Package chaos runs real worker processes against a real control plane, on loopback, while it kills,
// freezes and cuts off the workers and restarts the servers. It has only tests. docs/guarantees.md says
// what they check and how to run them.
package chaos

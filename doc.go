// Package leaselock provides locks on Kubernetes Leases.
package leaselock

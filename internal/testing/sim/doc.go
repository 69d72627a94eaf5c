// Package sim is a seeded simulation of Clients against a faulty API server, under testing/synctest.
// It has only tests. docs/guarantees.md says what they check and how to run them.
package sim

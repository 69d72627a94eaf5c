package main

import (
	"errors"
	"sync"
)

var errFenced = errors.New("refused: a later holder has been here")

// inventory stands in for a system outside Kubernetes. It keeps the highest token that it has seen, and refuses
// any lower one, in the same atomic step as the access.
type inventory struct {
	mu      sync.Mutex
	highest int64
	stock   int
}

func (inv *inventory) fenced(token int64, access func()) error {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if token < inv.highest {
		return errFenced
	}
	inv.highest = token
	access()
	return nil
}

// read is fenced too, or an old holder's write could land between a new holder's read and its write.
func (inv *inventory) read(token int64) (stock int, err error) {
	err = inv.fenced(token, func() { stock = inv.stock })
	return stock, err
}

func (inv *inventory) write(token int64, stock int) error {
	return inv.fenced(token, func() { inv.stock = stock })
}

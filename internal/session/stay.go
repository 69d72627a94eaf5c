package session

import "time"

// An Occupant is code that runs inside a Session. Its functions are called outside every mutex.
type Occupant struct {
	MaxHold time.Duration   // zero for no limit
	OnFault func(error)     // a request for a renewal has failed
	OnLost  func(why error) // called once at most
}

// A Stay is one Occupant's time in a Session. A Session has one Stay at a time, or none.
type Stay struct {
	session  *Session
	occupant Occupant
	began    time.Time
	left     bool // before the Session ended; Session.mu guards it
}

// Enter begins a Stay. If the Session has been lost already, the Stay's Err says so, and OnLost is not called.
func (s *Session) Enter(o Occupant) *Stay {
	stay := &Stay{session: s, occupant: o, began: time.Now()}
	_ = s.update(func() error {
		s.stay = stay
		s.scheduleDeadlineLocked()
		return nil
	})
	return stay
}

// Err returns nil while the Stay is good. Then it returns ErrStopped, or why the Session was lost during it.
func (st *Stay) Err() error {
	err := st.session.Err()
	st.session.mu.Lock()
	defer st.session.mu.Unlock()
	if st.left {
		return ErrStopped
	}
	return err
}

// Leave ends the Stay, and returns why the Session was lost before that, if it was. Renewal goes on.
func (st *Stay) Leave() error {
	s := st.session
	return s.update(func() error {
		st.left = true
		s.stay = nil
		s.scheduleDeadlineLocked()
		return nil
	})
}

// occupantLocked returns the present Occupant, or one that hears nothing.
func (s *Session) occupantLocked() Occupant {
	if s.stay == nil {
		return Occupant{OnFault: func(error) {}, OnLost: func(error) {}}
	}
	return s.stay.occupant
}
